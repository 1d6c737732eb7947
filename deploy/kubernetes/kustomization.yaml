# Needs a Secret named shardmill, with the keys redis-password and token: see docs/operations.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - data.yaml
  - redis.yaml
  - worker.yaml
  - dashboard.yaml
images:
  - name: shardmill
    newName: registry.invalid/shardmill # Where you pushed the image of deploy/Dockerfile.
    newTag: 0.2.0
