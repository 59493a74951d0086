apiVersion: apps/v1
kind: Deployment
metadata:
  name: clickmill-scheduler
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/component: scheduler}
  template:
    metadata:
      labels: {app.kubernetes.io/component: scheduler}
    spec:
      containers:
        - name: scheduler
          image: clickmill-train
          command: [dask, scheduler, --protocol, tls, --port, "8786", --no-dashboard,
                    --dashboard-address, "127.0.0.1:0", --preload, clickmill.runtime.without_http]
          ports: [{name: dask, containerPort: 8786}]
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: clickmill-scheduler
spec:
  selector: {app.kubernetes.io/component: scheduler}
  ports: [{name: dask, port: 8786}]
