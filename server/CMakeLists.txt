find_package(civetweb CONFIG REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)  # gRPC depends on it too.

# Links neither protobuf nor gRPC, so that ThreadSanitizer can check it.
add_library(shardplan_capacity STATIC
  capacity/budget.cc
  capacity/capacity.cc
  capacity/cpu_limit.cc
  capacity/memory_meter.cc
  capacity/reply_cache.cc
  capacity/shared_searches.cc
  capacity/upload_gate.cc
  capacity/worker_pool.cc)
target_include_directories(shardplan_capacity PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(shardplan_capacity PUBLIC absl::cord absl::status absl::statusor)

# Everything but main and the transport, so that tests and benchmarks can call handlers directly.
add_library(shardplan_handlers STATIC
  codec/attrs.cc
  codec/cost.cc
  codec/graph.cc
  codec/inference.cc
  codec/placement.cc
  codec/plan.cc
  codec/sort_maps.cc
  handlers/batch.cc
  handlers/catalog.cc
  handlers/inference.cc
  handlers/plan.cc
  handlers/reply.cc
  handlers/reshard.cc
  handlers/shards.cc
  log/log.cc
  metrics/metrics.cc)
target_include_directories(shardplan_handlers PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_definitions(shardplan_handlers PUBLIC SHARDPLAN_VERSION="${PROJECT_VERSION}")
target_link_libraries(shardplan_handlers PUBLIC
  shardplan_search shardplan_proto absl::function_ref absl::node_hash_set absl::time
  OpenSSL::Crypto prometheus-cpp::core)

# gRPC's health service brings no descriptor. With it linked in, reflection can describe Health.
find_path(GRPC_PROTO_DIR grpc/health/v1/health.proto PATH_SUFFIXES share/grpc-proto REQUIRED
          PATHS ${CMAKE_SYSTEM_PREFIX_PATH})
set(health ${CMAKE_CURRENT_BINARY_DIR}/grpc/health/v1/health.pb.cc)
add_custom_command(
  OUTPUT ${health}
  COMMAND protobuf::protoc -I ${GRPC_PROTO_DIR} --cpp_out=${CMAKE_CURRENT_BINARY_DIR}
          grpc/health/v1/health.proto
  COMMENT "Generating the health service's descriptor")
add_library(shardplan_health OBJECT ${health})
target_include_directories(shardplan_health SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(shardplan_health PUBLIC protobuf::libprotobuf)

add_executable(shardplan-server
  # Reflection needs the service's descriptor, which no code refers to.
  $<TARGET_OBJECTS:shardplan_proto>
  main.cc
  options.cc
  process/breaker.cc
  process/heap.cc
  process/monitor.cc
  transport/address.cc
  transport/call.cc
  transport/grpc_endpoint.cc
  transport/health_endpoint.cc
  transport/job.cc
  transport/metrics_endpoint.cc
  transport/planner_service.cc
  transport/uploads.cc)
target_link_libraries(shardplan-server PRIVATE
  shardplan_capacity shardplan_handlers shardplan_health shardplan_tls absl::flags absl::flags_parse
  absl::synchronization gRPC::grpc++_reflection civetweb::civetweb)

# gRPC allocates much on every call, and glibc's malloc makes a call about 6% dearer. Sanitizers
# bring their own.
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  find_library(TCMALLOC_LIBRARY NAMES tcmalloc_minimal libtcmalloc_minimal.so.4 REQUIRED)
  target_link_libraries(shardplan-server PRIVATE ${TCMALLOC_LIBRARY})
  set_property(SOURCE process/heap.cc PROPERTY COMPILE_DEFINITIONS SHARDPLAN_TCMALLOC)
endif()

install(TARGETS shardplan-server)
