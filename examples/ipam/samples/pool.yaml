# Two host addresses: 192.0.2.1 and 192.0.2.2.
apiVersion: ipam.example.com/v1
kind: Pool
metadata:
  name: office
spec:
  cidr: 192.0.2.0/30
