apiVersion: fleet.example.com/v1
kind: Broadcast
metadata:
  name: motd
spec:
  data:
    message: Maintenance is on Sunday.
---
apiVersion: fleet.example.com/v1
kind: Broadcast
metadata:
  name: privacy
spec:
  clusterSelector:
    matchLabels:
      region: eu
  data:
    retention: 30d
