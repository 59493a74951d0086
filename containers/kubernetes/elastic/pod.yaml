# This patch adds what all pods here have in common.
- op: add
  path: /spec/template/spec/automountServiceAccountToken
  value: false
- op: add
  path: /spec/template/spec/securityContext
  value: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
- op: add
  path: /spec/template/spec/volumes
  value:
    - {name: work, persistentVolumeClaim: {claimName: clickmill}}
    - {name: tls, secret: {secretName: clickmill-dask}}
- op: add
  path: /spec/template/spec/containers/0/volumeMounts
  value: [{name: work, mountPath: /work}, {name: tls, mountPath: /tls, readOnly: true}]
- op: add
  path: /spec/template/spec/containers/0/envFrom
  value: [{configMapRef: {name: clickmill-dask}}]
- op: add
  path: /spec/template/spec/containers/0/securityContext
  value: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
