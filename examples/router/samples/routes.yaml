apiVersion: router.example.com/v1
kind: Route
metadata:
  name: shop
spec:
  routerConfigName: edge
  host: shop.example.com
  path: /
  backend: 127.0.0.1:9000
---
apiVersion: router.example.com/v1
kind: Route
metadata:
  name: shop-api
spec:
  routerConfigName: edge
  host: shop.example.com
  path: /api/
  backend: 127.0.0.1:9001
---
# The backend has no port, so this one is not accepted.
apiVersion: router.example.com/v1
kind: Route
metadata:
  name: blog
spec:
  routerConfigName: edge
  host: blog.example.com
  path: /
  backend: 127.0.0.1
