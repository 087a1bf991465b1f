# Needs the KubeRay operator, an image built with `--target ray`, an API key and a token for Ray:
#   kubectl create secret generic opserve --from-literal key=$(opserve key)
#   kubectl create secret generic opserve-ray --from-literal auth_token=$(openssl rand -hex 32)
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: opserve
spec:
  headGroupSpec:
    rayStartParams: {num-cpus: "0", include-dashboard: "false"}
    template:
      spec:
        enableServiceLinks: false
        containers:
          - name: ray
            image: opserve:ray
            env:
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: opserve-ray, key: auth_token}
            resources:
              limits: {cpu: "1", memory: 4Gi}
            # KubeRay's own probes need wget and Ray's dashboard, which the image lacks.
            livenessProbe: &head
              tcpSocket: {port: 6379}
              initialDelaySeconds: 20
            readinessProbe: *head
  workerGroupSpecs:
    - groupName: cpu
      replicas: 2
      minReplicas: 1
      maxReplicas: 16
      rayStartParams: {node-manager-port: "6380"}
      template:
        spec:
          enableServiceLinks: false
          containers:
            - name: ray
              image: opserve:ray
              env:
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: opserve-ray, key: auth_token}
              resources:
                limits: {cpu: "8", memory: 32Gi}
              livenessProbe: &worker
                tcpSocket: {port: 6380}
                initialDelaySeconds: 20
              readinessProbe: *worker
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: opserve
spec:
  serviceName: opserve
  selector:
    matchLabels: {app: opserve}
  template:
    metadata:
      labels: {app: opserve}
    spec:
      # The links of the Service below would set OPSERVE_PORT=tcp://ADDRESS:8000.
      enableServiceLinks: false
      securityContext: {fsGroup: 10001}
      terminationGracePeriodSeconds: 40
      containers:
        - name: opserve
          image: opserve:ray
          command: [sh, -c]
          args:
            - ray start --address "$OPSERVE_RAY" --num-cpus 0 && exec opserve serve
          env:
            - {name: OPSERVE_RAY, value: "opserve-head-svc:6379"}
            - name: OPSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: opserve, key: key}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: opserve-ray, key: auth_token}
          resources:
            limits: {cpu: "2", memory: 16Gi}
          readinessProbe:
            httpGet: {path: /health/ready, port: 8000}
          volumeMounts:
            - {name: state, mountPath: /var/lib/opserve}
            - {name: objects, mountPath: /dev/shm}
      volumes:
        - name: objects
          emptyDir: {medium: Memory}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: opserve
spec:
  selector: {app: opserve}
  ports:
    - {port: 8000}
