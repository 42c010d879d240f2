# Three Claims for two addresses. One waits, and is served when another is deleted.
apiVersion: ipam.example.com/v1
kind: Claim
metadata:
  name: laptop
spec:
  pool: office
---
apiVersion: ipam.example.com/v1
kind: Claim
metadata:
  name: printer
spec:
  pool: office
---
apiVersion: ipam.example.com/v1
kind: Claim
metadata:
  name: scanner
spec:
  pool: office
