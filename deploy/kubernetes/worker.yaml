apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardmill-worker
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: shardmill, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: shardmill, app.kubernetes.io/component: worker}
    spec:
      # Longer than --grace, so that a unit which outlasts that is handed back before SIGKILL.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: shardmill
          args: [worker, --grace=20, --json]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: shardmill, key: redis-password}
            - {name: SHARDMILL_REDIS, value: "redis://:$(REDIS_PASSWORD)@shardmill-redis:6379"}
            - {name: SHARDMILL_HEARTBEAT, value: /tmp/heartbeat}
          # The heartbeat goes on while Redis is away, so an outage restarts no worker.
          startupProbe:
            exec:
              command: [sh, -c, find "$SHARDMILL_HEARTBEAT" -mmin -1 | grep -q .]
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            exec:
              command: [sh, -c, find "$SHARDMILL_HEARTBEAT" -mmin -1 | grep -q .]
            periodSeconds: 15
            timeoutSeconds: 5
          # The CPU limit sets the number of slots. Without one, a pod starts a slot for each core of its node.
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: shardmill-data}
        - name: tmp
          emptyDir: {}
