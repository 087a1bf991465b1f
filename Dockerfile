ARG BASE=python:3.14-slim

FROM ${BASE} AS build
COPY pyproject.toml README.md LICENSE /source/
COPY clients /source/clients
COPY core /source/core
COPY kernels /source/kernels
COPY service /source/service
RUN python3 -m venv /opt/opserve && /opt/opserve/bin/pip install --no-cache-dir /source

FROM build AS build-gpu
RUN /opt/opserve/bin/pip install --no-cache-dir "/source[gpu]"

FROM build AS build-ray
RUN /opt/opserve/bin/pip install --no-cache-dir "/source[ray]"

FROM ${BASE} AS service
RUN useradd --system --uid 10001 opserve && install -d -o opserve /var/lib/opserve
ENV PATH=/opt/opserve/bin:$PATH \
    OPSERVE_HOST=0.0.0.0 \
    OPSERVE_KEY_FILE=/var/lib/opserve/keys \
    OPSERVE_DATA_DIR=/var/lib/opserve/data \
    OPSERVE_CACHE_DIR=/var/lib/opserve/cache
USER opserve
VOLUME /var/lib/opserve
EXPOSE 8000
# The certificate is not verified, because it is not issued for the loopback address.
# Like the service, this ignores the service link OPSERVE_PORT=tcp://ADDRESS:PORT.
HEALTHCHECK --interval=10s --start-period=10s CMD ["python3", "-c", "import httpx, os; \
scheme = 'https' if os.getenv('OPSERVE_SSL_CERTFILE') else 'http'; \
port = os.getenv('OPSERVE_PORT', ''); \
url = f'{scheme}://127.0.0.1:{port if port.isdecimal() else 8000}/health/ready'; \
httpx.get(url, verify=False, trust_env=False).raise_for_status()"]
ENTRYPOINT ["opserve"]
CMD ["serve"]

# CUDA's libraries are installed from wheels, and NVIDIA's container toolkit mounts the driver.
FROM service AS gpu
COPY --from=build-gpu /opt/opserve /opt/opserve
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    CUPY_CACHE_DIR=/var/lib/opserve/cache/cupy

# One image for a cluster's head node, its worker nodes and the service.
FROM service AS ray
COPY --from=build-ray /opt/opserve /opt/opserve
# A new volume for the cluster's token inherits the owner of this directory.
USER root
RUN install -d -o opserve -m 700 /var/lib/ray
USER opserve
ENV HOME=/tmp RAY_USAGE_STATS_ENABLED=0

# The last stage is the default target.
FROM service AS cpu
COPY --from=build /opt/opserve /opt/opserve
