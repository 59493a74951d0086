apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: clickmill
spec:
  # The Job writes it while servers on other nodes read it.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
