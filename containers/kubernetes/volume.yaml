apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: clickmill
spec:
  # The Job writes to this volume while servers on other nodes read it.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
