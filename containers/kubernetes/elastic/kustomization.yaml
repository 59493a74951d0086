apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [scheduler.yaml, workers.yaml, job.yaml]
labels:
  - pairs: {app.kubernetes.io/name: clickmill}
    includeSelectors: true
# Set newName and newTag to the name and tag of the image in your registry.
images:
  - {name: clickmill-train, newName: clickmill-train, newTag: 0.1.0}
# Every Dask process presents the certificate in the secret clickmill-dask, and trusts no other.
configMapGenerator:
  - name: clickmill-dask
    literals:
      - DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True
      - DASK_DISTRIBUTED__COMM__TLS__CA_FILE=/tls/dask.pem
      - DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT=/tls/dask.pem
      - DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT=/tls/dask.pem
      - DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT=/tls/dask.pem
patches:
  - path: pod.yaml
    target: {kind: Deployment|Job}
