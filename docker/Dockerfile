# From the repository's root: docker build -f docker/Dockerfile -t shardplan .
FROM debian:bookworm-slim AS build
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      cmake g++ grpc-proto libabsl-dev libgrpc++-dev libprotobuf-dev libtcmalloc-minimal4 \
      ninja-build pkgconf prometheus-cpp-dev protobuf-compiler protobuf-compiler-grpc
WORKDIR /src
COPY CMakeLists.txt CMakePresets.json ./
COPY proto proto
COPY core core
COPY server server
COPY client client
RUN cmake --preset release -DSHARDPLAN_BUILD_TESTS=OFF \
 && cmake --build build --parallel "$(nproc)" --target shardplan-server shardplan \
 && strip build/bin/shardplan-server build/bin/shardplan

FROM debian:bookworm-slim
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      libcivetweb1 libgrpc++1.51 libprometheus-cpp-core1.0 libtcmalloc-minimal4 \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/build/bin/shardplan-server /src/build/bin/shardplan /usr/local/bin/
# Numeric, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
EXPOSE 50051 50052 9464
# The health port stays in plaintext, so this works under TLS too.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s \
  CMD ["shardplan", "health", "--server=127.0.0.1:50052", "--timeout=3s"]
# Arguments to `docker run` come last, and so override these.
ENTRYPOINT ["shardplan-server", "--listen=0.0.0.0:50051", "--health_listen=0.0.0.0:50052", \
            "--metrics_listen=0.0.0.0:9464"]
