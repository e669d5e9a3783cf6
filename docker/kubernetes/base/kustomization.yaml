# Plaintext, for a trusted network: kubectl apply --kustomize docker/kubernetes/base
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
  - disruption-budget.yaml
images:
  - name: shardplan
    newName: shardplan # Where you pushed it, such as registry.example.com/shardplan.
    newTag: 0.1.0
