apiVersion: password.example.com/v1
kind: Password
metadata:
  name: database
spec:
  rotation:
    everySeconds: 86400
---
apiVersion: password.example.com/v1alpha1
kind: Password
metadata:
  name: cache
spec:
  secret: cache-login
  seconds: 60
