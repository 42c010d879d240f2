apiVersion: webapp.example.com/v1
kind: WebApp
metadata:
  name: shop
spec:
  image: registry.example.com/shop:1.0
  replicas: 2
  port: 8080
---
# It has no port, and so no Service. It wants no pod, and so is ready even with no nodes.
apiVersion: webapp.example.com/v1
kind: WebApp
metadata:
  name: worker
spec:
  image: registry.example.com/worker:1.0
  replicas: 0
