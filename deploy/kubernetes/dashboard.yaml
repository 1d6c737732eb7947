apiVersion: apps/v1
kind: Deployment
metadata:
  name: shardmill-dashboard
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: shardmill, app.kubernetes.io/component: dashboard}
  template:
    metadata:
      labels: {app.kubernetes.io/name: shardmill, app.kubernetes.io/component: dashboard}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: dashboard
          image: shardmill
          args: [dashboard, --host=0.0.0.0, --port=8765]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: shardmill, key: redis-password}
            - {name: SHARDMILL_REDIS, value: "redis://:$(REDIS_PASSWORD)@shardmill-redis:6379"}
            - name: SHARDMILL_TOKEN
              valueFrom:
                secretKeyRef: {name: shardmill, key: token}
            # Add the name of any ingress.
            - {name: SHARDMILL_ALLOW_HOSTS, value: shardmill-dashboard}
          ports:
            - {name: http, containerPort: 8765}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 15
            timeoutSeconds: 5
            failureThreshold: 5
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi}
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
---
apiVersion: v1
kind: Service
metadata:
  name: shardmill-dashboard
spec:
  selector: {app.kubernetes.io/name: shardmill, app.kubernetes.io/component: dashboard}
  ports:
    - {name: http, port: 8765, targetPort: http}
