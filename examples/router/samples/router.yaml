apiVersion: router.example.com/v1
kind: RouterConfig
metadata:
  name: edge
spec:
  listen: 8080
  address: 127.0.0.1
