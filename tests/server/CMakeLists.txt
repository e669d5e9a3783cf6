add_library(shardplan_server_test_support STATIC
  support/channel.cc
  support/http.cc
  support/messages.cc
  support/request_walk.cc
  support/server_fixture.cc)
target_link_libraries(shardplan_server_test_support PUBLIC
  shardplan::proto shardplan_test_support absl::function_ref absl::time GTest::gmock)
target_compile_options(shardplan_server_test_support PRIVATE -O0)

shardplan_add_test(server_test
  SOURCES answers_test.cc concurrency_test.cc invalid_request_test.cc lifecycle_test.cc
          limits_test.cc locate_test.cc metrics_test.cc mutation_test.cc plan_test.cc
          pricing_test.cc search_test.cc strict_wire_test.cc
  LIBRARIES shardplan_server_test_support shardplan_health)
target_compile_definitions(server_test PRIVATE SHARDPLAN_VERSION="${PROJECT_VERSION}")

shardplan_add_test(log_test SOURCES log_test.cc LIBRARIES shardplan_log protobuf::libprotobuf)

add_subdirectory(threads)
