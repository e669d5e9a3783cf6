set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})

set(topics catalog cost graph inference job placement reshard service shards summary)
list(TRANSFORM topics REPLACE "(.+)" "${CMAKE_CURRENT_SOURCE_DIR}/shardplan/v1/\\1.proto"
     OUTPUT_VARIABLE schemas)
list(TRANSFORM topics REPLACE "(.+)" "${generated}/shardplan/v1/\\1.pb.cc" OUTPUT_VARIABLE sources)
list(APPEND sources ${generated}/shardplan/v1/service.grpc.pb.cc)
list(TRANSFORM sources REPLACE "\\.cc$" ".h" OUTPUT_VARIABLE headers)

add_custom_command(
  OUTPUT ${sources} ${headers}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${generated} ${schemas}
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --grpc_out=${generated}
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
          ${CMAKE_CURRENT_SOURCE_DIR}/shardplan/v1/service.proto
  DEPENDS ${schemas}
  COMMENT "Generating C++ from the schema")

add_library(shardplan_proto STATIC ${sources})
add_library(shardplan::proto ALIAS shardplan_proto)
set_target_properties(shardplan_proto PROPERTIES EXPORT_NAME proto)
target_include_directories(shardplan_proto SYSTEM PUBLIC
  $<BUILD_INTERFACE:${generated}> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(shardplan_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)

install(TARGETS shardplan_proto EXPORT shardplan)
install(FILES ${headers} ${schemas} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/shardplan/v1)
