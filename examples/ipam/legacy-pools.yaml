# For `--legacy-pools`.
pools:
  - name: lab
    cidr: 198.51.100.0/24
  - name: guests
    cidr: 203.0.113.0/28
