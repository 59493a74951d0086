# The job starts one parameter server beside each of these workers.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: clickmill-parameter-servers
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: parameter-server}
  template:
    metadata:
      labels: {app.kubernetes.io/component: parameter-server}
    spec:
      containers:
        - name: worker
          image: clickmill-train
          command: [dask, worker, "tls://clickmill-scheduler:8786", --resources, parameter-server=1,
                    --no-nanny, --nthreads, "1", --memory-limit, "0", --no-dashboard,
                    --dashboard-address, "127.0.0.1:0", --preload, clickmill.runtime.without_http]
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}
---
# It starts one trainer beside each of these. You can scale them while it runs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: clickmill-trainers
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: trainer}
  template:
    metadata:
      labels: {app.kubernetes.io/component: trainer}
    spec:
      containers:
        - name: worker
          image: clickmill-train
          command: [dask, worker, "tls://clickmill-scheduler:8786",
                    --no-nanny, --nthreads, "2", --memory-limit, "0", --no-dashboard,
                    --dashboard-address, "127.0.0.1:0", --preload, clickmill.runtime.without_http]
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
---
# The pool grows while its trainers are busy, and shrinks again once the job has ended.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: clickmill-trainers
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: clickmill-trainers}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: 50}}
