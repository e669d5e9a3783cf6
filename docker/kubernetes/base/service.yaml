apiVersion: v1
kind: Service
metadata:
  name: shardplan
  labels:
    app.kubernetes.io/name: shardplan
spec:
  # Headless: DNS gives clients every ready replica, and they balance call by call. A virtual IP
  # would tie each client's one connection to one replica.
  clusterIP: None
  selector:
    app.kubernetes.io/name: shardplan
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
    - {name: metrics, port: 9464, targetPort: metrics, appProtocol: http}
