# This trains on the days that are prepared in the volume clickmill.
apiVersion: batch/v1
kind: Job
metadata:
  name: clickmill-elastic-train
spec:
  # Resume the Job once the servers' workers run. Without them, it puts the servers beside trainers.
  suspend: true
  # A retry resumes from the last checkpoint. A dead pod's lease on the workspace takes 45 s to
  # expire.
  backoffLimit: 8
  # The status 3 reports a version that was held back, which a retry would only train again.
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: {operator: In, values: [3]}
  template:
    metadata:
      labels: {app.kubernetes.io/component: elastic-train}
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: clickmill-train
          command: [clickmill, train, --base-dir, /work, --model, deepfm, --valid-days, "2",
                    --strategy, ps, --servers, "2", --scheduler, "tls://clickmill-scheduler:8786"]
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
