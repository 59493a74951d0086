apiVersion: apps/v1
kind: Deployment
metadata:
  name: clickmill-serve
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: serve}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/component: serve}
    spec:
      automountServiceAccountToken: false
      # Service links would add CLICKMILL_* variables, and clickmill's options use that prefix.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: work
          persistentVolumeClaim: {claimName: clickmill, readOnly: true}
        # The server memory-maps its own copies of the model versions that it has loaded.
        - name: copies
          emptyDir: {}
      containers:
        - name: serve
          image: clickmill-serve
          command: [clickmill, serve, --base-dir, /work, --host, 0.0.0.0, --grpc-port, "8001"]
          env:
            # To serve without a token, replace this with CLICKMILL_NO_AUTH and the value "1".
            - name: CLICKMILL_TOKEN
              valueFrom:
                secretKeyRef: {name: clickmill-token, key: token}
          ports: [{name: http, containerPort: 8000}, {name: grpc, containerPort: 8001}]
          volumeMounts:
            - {name: work, mountPath: /work, readOnly: true}
            - {name: copies, mountPath: /var/tmp}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            # A full queue of the largest request bodies takes 2 GB.
            limits: {cpu: "2", memory: 4Gi}
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
          # A pod is ready once the Job has published a model.
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # The Service needs a moment to stop sending requests here.
            preStop:
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: clickmill-serve
spec:
  selector: {app.kubernetes.io/component: serve}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: clickmill-serve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: clickmill-serve}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
