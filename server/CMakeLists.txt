find_package(civetweb CONFIG REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)  # gRPC depends on it too.

# Each folder uses only the core and folders above it.
shardplan_add_folder(constants shardplan_base)
shardplan_add_folder(log absl::status absl::strings absl::time)
# Links neither Protobuf nor gRPC, so that ThreadSanitizer can check it.
shardplan_add_folder(capacity shardplan_constants absl::cord)
shardplan_add_folder(metrics shardplan_capacity shardplan_rules prometheus-cpp::core)
shardplan_add_folder(codec shardplan_constants shardplan_job shardplan_proto OpenSSL::Crypto)
# Serves nothing, so that fuzzers and benchmarks can call the handlers directly.
shardplan_add_folder(handlers shardplan_codec shardplan_metrics absl::node_hash_set absl::time)
shardplan_add_folder(calls shardplan_handlers shardplan_log)
shardplan_add_folder(options shardplan_capacity absl::flags absl::time)
shardplan_add_folder(transport shardplan_calls shardplan_options gRPC::grpc++_reflection
                     civetweb::civetweb)
shardplan_add_folder(process shardplan_metrics)

target_compile_definitions(shardplan_constants PRIVATE SHARDPLAN_VERSION="${PROJECT_VERSION}")

# The options share client/tls, whose own include path would show them the whole tree.
set(client ${CMAKE_CURRENT_BINARY_DIR}/include/options/client)
file(MAKE_DIRECTORY ${client})
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/client/tls ${client}/tls SYMBOLIC)
target_link_libraries(shardplan_options INTERFACE $<LINK_ONLY:shardplan_tls>)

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

# Reflection needs the service's descriptor, which no code refers to.
add_executable(shardplan-server main.cc $<TARGET_OBJECTS:shardplan_proto>)
target_link_libraries(shardplan-server PRIVATE
  shardplan_process shardplan_transport shardplan_health absl::flags_parse absl::synchronization)

# gRPC allocates much on every call, and glibc's malloc makes a call about 6% dearer. Sanitizers
# bring their own.
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  find_library(TCMALLOC_LIBRARY NAMES tcmalloc_minimal libtcmalloc_minimal.so.4 REQUIRED)
  target_link_libraries(shardplan_process PRIVATE ${TCMALLOC_LIBRARY})
  target_compile_definitions(shardplan_process PRIVATE SHARDPLAN_TCMALLOC)
endif()

install(TARGETS shardplan-server)
