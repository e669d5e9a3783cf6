# Mutual TLS. Put the three files below beside this one, where git ignores them, and then:
# kubectl apply --kustomize docker/kubernetes/mtls
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
# The Secret's name ends in a hash of these files, so applying new ones rolls the replicas.
secretGenerator:
  - name: shardplan-tls
    type: kubernetes.io/tls
    files:
      - tls.crt # The server's certificate chain, for the name that clients dial.
      - tls.key
      - ca.crt # The authorities whose clients are let in.
patches:
  - path: deployment-patch.yaml
    target: {kind: Deployment, name: shardplan}
