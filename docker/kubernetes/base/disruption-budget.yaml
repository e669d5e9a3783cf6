apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shardplan
  labels:
    app.kubernetes.io/name: shardplan
spec:
  maxUnavailable: 1
  # A replica that serves nobody need not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: shardplan
