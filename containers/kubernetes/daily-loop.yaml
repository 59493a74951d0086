# This runs examples/daily_loop.py on the days in /work/logs. containers/README.md says how to add it.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: clickmill-daily-loop
spec:
  schedule: "30 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # A retry resumes where the script stopped. A dead pod's lease on the workspace takes 45 s to
      # expire.
      backoffLimit: 8
      # The status 3 reports a refused day or a held-back version, which a retry would hide.
      podFailurePolicy:
        rules:
          - action: FailJob
            onExitCodes: {operator: In, values: [3]}
      template:
        metadata:
          labels: {app.kubernetes.io/component: daily-loop}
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
            - name: script
              configMap: {name: clickmill-daily-loop}
          containers:
            - name: loop
              command: [python, /script/daily_loop.py, /work/logs, /work]
              image: clickmill-train
              volumeMounts:
                - {name: work, mountPath: /work}
                - {name: script, mountPath: /script}
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {cpu: "2", memory: 4Gi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
