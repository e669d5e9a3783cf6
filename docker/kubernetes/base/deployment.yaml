apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardplan
  labels:
    app.kubernetes.io/name: shardplan
spec:
  # No `replicas`: the autoscaler owns it, and applying this file must not reset it.
  selector:
    matchLabels:
      app.kubernetes.io/name: shardplan
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  # Clients find replicas through DNS, whose answers are cached for up to 30 s. A new replica must
  # be in every answer before an old one stops, or a client could be left knowing only dead ones.
  minReadySeconds: 45
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shardplan
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      # A Service named shardplan must not fill the environment with SHARDPLAN_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60 # Above --drain_delay and --drain_timeout together.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: shardplan
          matchLabelKeys: [pod-template-hash]
      containers:
        - name: server
          image: shardplan
          args:
            - --listen=0.0.0.0:50051
            - --health_listen=0.0.0.0:50052
            - --metrics_listen=0.0.0.0:9464
            - --max_connection_age=5m # Clients look for new replicas when they reconnect.
            - --drain_delay=5s
            - --drain_timeout=45s
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          # The pools follow the CPU limit. With its default flags the server stays under 2 GB.
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          # The kubelet's gRPC probes cannot use TLS, so they call the plaintext health port.
          startupProbe:
            grpc: {port: 50052}
            periodSeconds: 1
            timeoutSeconds: 1
            failureThreshold: 30
          readinessProbe:
            grpc: {port: 50052, service: shardplan.v1.ShardPlanner}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 3
          # Patient, since a restart loses the plans being searched and the cache.
          livenessProbe:
            grpc: {port: 50052}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
