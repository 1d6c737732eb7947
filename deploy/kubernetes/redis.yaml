apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shardmill-redis
spec:
  serviceName: shardmill-redis
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: shardmill, app.kubernetes.io/component: redis}
  template:
    metadata:
      labels: {app.kubernetes.io/name: shardmill, app.kubernetes.io/component: redis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.4
          # The password goes in on standard input, because every user of the node can read a command line.
          command:
            - sh
            - -c
            - |
              exec redis-server - --appendonly yes --maxmemory-policy noeviction <<END
              requirepass "${REDISCLI_AUTH:?}"
              END
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: shardmill, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec:
              command: [sh, -c, redis-cli ping | grep -q PONG]
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: redis}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: redis, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: redis
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 4Gi
---
apiVersion: v1
kind: Service
metadata:
  name: shardmill-redis
spec:
  selector: {app.kubernetes.io/name: shardmill, app.kubernetes.io/component: redis}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
# Only shardmill's own pods reach Redis. Give a producer's pod the same name label.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shardmill-redis
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: shardmill, app.kubernetes.io/component: redis}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: shardmill}
      ports:
        - port: redis
