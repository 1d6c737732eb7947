# Inputs and outputs, at /data in every pod. User 10001 must be able to write to it. The pods set no
# fsGroup, which would change the ownership of every file that is already there.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shardmill-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
