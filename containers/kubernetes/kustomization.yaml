apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [volume.yaml, job.yaml, server.yaml]
labels:
  - pairs: {app.kubernetes.io/name: clickmill}
    includeSelectors: true
# Set newName and newTag to the names and tags of the images in your registry.
images:
  - {name: clickmill-train, newName: clickmill-train, newTag: 0.1.0}
  - {name: clickmill-serve, newName: clickmill-serve, newTag: 0.1.0}
