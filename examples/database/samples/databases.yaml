apiVersion: database.example.com/v1
kind: Database
metadata:
  name: orders
spec:
  version: "16.3"
  replicas: 1
  storage: 10Gi
  config:
    max_connections: "200"
    log_line_prefix: "%m [%p] "
