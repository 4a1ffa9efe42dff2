# An example from `shardwalk launch k8s --dry_run`, for 1B edges and 10M nodes.
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardwalk-shop-files
  labels:
    app.kubernetes.io/instance: shardwalk-shop
    app.kubernetes.io/component: files
data:
  job.yaml: |
    etype2files:
      user2click2item: /data/clicks/
    threads: 8
    task_name: shop
    model: metapath2vec
  ip_list.txt: |
    shardwalk-shop-graph-0.shardwalk-shop-graph:8813
    shardwalk-shop-graph-1.shardwalk-shop-graph:8813
    shardwalk-shop-ps-0.shardwalk-shop-ps:8900 ps
    shardwalk-shop-ps-1.shardwalk-shop-ps:8900 ps
---
apiVersion: v1
kind: Secret
metadata:
  name: shardwalk-shop-token
  labels:
    app.kubernetes.io/instance: shardwalk-shop
    app.kubernetes.io/component: token
stringData:
  token: replace-me
---
apiVersion: v1
kind: Service
metadata:
  name: shardwalk-shop-graph
  labels:
    app.kubernetes.io/instance: shardwalk-shop
    app.kubernetes.io/component: graph
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/instance: shardwalk-shop
    app.kubernetes.io/component: graph
  ports:
  - name: grpc
    port: 8813
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shardwalk-shop-graph
  labels:
    app.kubernetes.io/instance: shardwalk-shop
    app.kubernetes.io/component: graph
spec:
  serviceName: shardwalk-shop-graph
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/instance: shardwalk-shop
      app.kubernetes.io/component: graph
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: shardwalk-shop
        app.kubernetes.io/component: graph
    spec:
      restartPolicy: Always
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: graph
        image: shardwalk
        command:
        - python
        - -Pm
        - shardwalk.launch
        - graph_server
        - --server_id
        - $(POD_INDEX)
        - --bind
        - '[$(POD_IP)]:8813'
        - --conf
        - /etc/shardwalk/job.yaml
        - --ip_config
        - /etc/shardwalk/ip_list.txt
        workingDir: /data
        env:
        - name: POD_INDEX
          valueFrom:
            fieldRef:
              fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
        - name: POD_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: SHARDWALK_TOKEN
          valueFrom:
            secretKeyRef:
              name: shardwalk-shop-token
              key: token
        resources:
          requests:
            cpu: '8'
            memory: 3500Mi
            ephemeral-storage: 10804Mi
          limits:
            memory: 3500Mi
        volumeMounts:
        - name: files
          mountPath: /etc/shardwalk
          readOnly: true
        - name: data
          mountPath: /data
        - name: scratch
          mountPath: /tmp
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        terminationMessagePolicy: FallbackToLogsOnError
        ports:
        - name: grpc
          containerPort: 8813
        readinessProbe:
          grpc:
            port: 8813
          periodSeconds: 5
        livenessProbe:
          tcpSocket:
            port: 8813
          failureThreshold: 6
      volumes:
      - name: files
        configMap:
          name: shardwalk-shop-files
      - name: data
        persistentVolumeClaim:
          claimName: shardwalk
      - name: scratch
        emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: shardwalk-shop-ps
  labels:
    app.kubernetes.io/instance: shardwalk-shop
    app.kubernetes.io/component: ps
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/instance: shardwalk-shop
    app.kubernetes.io/component: ps
  ports:
  - name: grpc
    port: 8900
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shardwalk-shop-ps
  labels:
    app.kubernetes.io/instance: shardwalk-shop
    app.kubernetes.io/component: ps
spec:
  serviceName: shardwalk-shop-ps
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/instance: shardwalk-shop
      app.kubernetes.io/component: ps
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: shardwalk-shop
        app.kubernetes.io/component: ps
    spec:
      restartPolicy: Always
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: ps
        image: shardwalk
        command:
        - python
        - -Pm
        - shardwalk.launch
        - param_server
        - --server_id
        - $(POD_INDEX)
        - --bind
        - '[$(POD_IP)]:8900'
        - --conf
        - /etc/shardwalk/job.yaml
        - --ip_config
        - /etc/shardwalk/ip_list.txt
        workingDir: /data
        env:
        - name: POD_INDEX
          valueFrom:
            fieldRef:
              fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
        - name: POD_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: SHARDWALK_TOKEN
          valueFrom:
            secretKeyRef:
              name: shardwalk-shop-token
              key: token
        resources:
          requests:
            cpu: '8'
            memory: 3740Mi
          limits:
            memory: 3740Mi
        volumeMounts:
        - name: files
          mountPath: /etc/shardwalk
          readOnly: true
        - name: data
          mountPath: /data
        - name: scratch
          mountPath: /tmp
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        terminationMessagePolicy: FallbackToLogsOnError
        ports:
        - name: grpc
          containerPort: 8900
        readinessProbe:
          grpc:
            port: 8900
          periodSeconds: 5
        livenessProbe:
          tcpSocket:
            port: 8900
          failureThreshold: 6
      volumes:
      - name: files
        configMap:
          name: shardwalk-shop-files
      - name: data
        persistentVolumeClaim:
          claimName: shardwalk
      - name: scratch
        emptyDir: {}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: shardwalk-shop-workers
  labels:
    app.kubernetes.io/instance: shardwalk-shop
    app.kubernetes.io/component: workers
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 12
  podFailurePolicy:
    rules:
    - action: FailJob
      onExitCodes:
        operator: In
        values:
        - 2
        - 3
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: 'True'
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: shardwalk-shop
        app.kubernetes.io/component: workers
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: workers
        image: shardwalk
        command:
        - python
        - -Pm
        - shardwalk.launch
        - trainer
        - --worker_id
        - $(POD_INDEX)
        - --workers
        - '4'
        - --run_id
        - example
        - --conf
        - /etc/shardwalk/job.yaml
        - --ip_config
        - /etc/shardwalk/ip_list.txt
        workingDir: /data
        env:
        - name: POD_INDEX
          valueFrom:
            fieldRef:
              fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
        - name: SHARDWALK_TOKEN
          valueFrom:
            secretKeyRef:
              name: shardwalk-shop-token
              key: token
        resources:
          requests:
            cpu: '8'
            memory: 16384Mi
          limits:
            memory: 16384Mi
        volumeMounts:
        - name: files
          mountPath: /etc/shardwalk
          readOnly: true
        - name: data
          mountPath: /data
        - name: scratch
          mountPath: /tmp
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        terminationMessagePolicy: FallbackToLogsOnError
      volumes:
      - name: files
        configMap:
          name: shardwalk-shop-files
      - name: data
        persistentVolumeClaim:
          claimName: shardwalk
      - name: scratch
        emptyDir: {}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: shardwalk-shop-infer
  labels:
    app.kubernetes.io/instance: shardwalk-shop
    app.kubernetes.io/component: infer
spec:
  completions: 1
  parallelism: 1
  backoffLimit: 3
  podFailurePolicy:
    rules:
    - action: FailJob
      onExitCodes:
        operator: In
        values:
        - 2
        - 3
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: 'True'
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: shardwalk-shop
        app.kubernetes.io/component: infer
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: infer
        image: shardwalk
        command:
        - python
        - -P
        - -m
        - shardwalk
        - launch
        - finish
        - --run_id
        - example
        - --command
        - shardwalk infer
        - --conf
        - /etc/shardwalk/job.yaml
        - --ip_config
        - /etc/shardwalk/ip_list.txt
        workingDir: /data
        env:
        - name: SHARDWALK_TOKEN
          valueFrom:
            secretKeyRef:
              name: shardwalk-shop-token
              key: token
        resources:
          requests:
            cpu: '8'
            memory: 368Mi
            ephemeral-storage: 192Mi
          limits:
            memory: 368Mi
        volumeMounts:
        - name: files
          mountPath: /etc/shardwalk
          readOnly: true
        - name: data
          mountPath: /data
        - name: scratch
          mountPath: /tmp
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        terminationMessagePolicy: FallbackToLogsOnError
      volumes:
      - name: files
        configMap:
          name: shardwalk-shop-files
      - name: data
        persistentVolumeClaim:
          claimName: shardwalk
      - name: scratch
        emptyDir: {}
