# One Redis on a disk. To use a managed one, or Sentinel, leave this file out and set THINKROUTE_REDIS.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: thinkroute-redis
spec:
  accessModes: [ReadWriteOnce]
  resources:
    # The append-only file grows to twice its size before a new one is written beside it.
    requests: {storage: 10Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: thinkroute-redis
spec:
  replicas: 1
  # Two at once would each see half of the streams.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: thinkroute-redis}
  template:
    metadata:
      labels: {app: thinkroute-redis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7-alpine
          # Stored responses live only here, so each write is on disk before it is acknowledged. When it is
          # full, Redis drops what has gone unused for longest. Live logs are always in use.
          args: [redis-server, --appendonly, "yes", --appendfsync, always, --save, "",
                 --maxmemory, 2gb, --maxmemory-policy, volatile-lru]
          volumeMounts:
            - {name: data, mountPath: /data}
          ports:
            - {name: redis, containerPort: 6379}
          resources:
            # Rewriting the append-only file takes memory too.
            requests: {cpu: 500m, memory: 3Gi}
            limits: {memory: 3Gi}
          readinessProbe:
            exec: {command: [redis-cli, ping]}
            periodSeconds: 5
          livenessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: thinkroute-redis}
---
apiVersion: v1
kind: Service
metadata:
  name: thinkroute-redis
spec:
  selector: {app: thinkroute-redis}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
# Redis holds prompts and outputs and has no password, so only the replicas may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: thinkroute-redis
spec:
  podSelector:
    matchLabels: {app: thinkroute-redis}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: thinkroute}
      ports:
        - {port: 6379}
