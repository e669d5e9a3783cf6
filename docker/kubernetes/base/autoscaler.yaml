apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: shardplan
  labels:
    app.kubernetes.io/name: shardplan
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: shardplan
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target:
          type: Utilization
          averageUtilization: 60
  behavior:
    # Load comes in bursts as jobs start, and a replica that goes takes its plan cache along.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
