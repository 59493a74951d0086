apiVersion: batch/v1
kind: Job
metadata:
  name: clickmill-train
spec:
  # On a retry, each command resumes where it stopped. A dead pod's lease on the workspace takes
  # 45 s to expire.
  backoffLimit: 8
  template:
    metadata:
      labels: {app.kubernetes.io/component: train}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: work
          persistentVolumeClaim: {claimName: clickmill}
      initContainers:
        - &step
          name: get
          # To use real days, change the command to [clickmill, download, --days, 0-2]
          command: [clickmill, synth, --days, 0-2, --rows, "300000"]
          image: clickmill-train
          env: [{name: CLICKMILL_BASE_DIR, value: /work}]
          volumeMounts: [{name: work, mountPath: /work}]
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
        - <<: *step
          name: prepare
          command: [clickmill, prepare, --fit-days, 0-1]
      containers:
        - <<: *step
          name: train
          command: [clickmill, train, --model, deepfm, --valid-days, "2"]
