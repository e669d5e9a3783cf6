add_library(shardplan_client_test_support STATIC mock_server.cc)
target_link_libraries(shardplan_client_test_support PUBLIC
  shardplan::client shardplan_test_support)

shardplan_add_test(client_test
  SOURCES cpp/client_test.cc cpp/install_test.cc
  LIBRARIES shardplan_client_test_support absl::cleanup absl::synchronization)
target_compile_definitions(client_test PRIVATE
  SHARDPLAN_CMAKE="${CMAKE_COMMAND}"
  SHARDPLAN_GENERATOR="${CMAKE_GENERATOR}"
  SHARDPLAN_CXX="${CMAKE_CXX_COMPILER}"
  SHARDPLAN_CXX_FLAGS="${CMAKE_CXX_FLAGS}"
  SHARDPLAN_BUILD_DIR="${PROJECT_BINARY_DIR}"
  SHARDPLAN_OUTSIDE_PROJECT="${CMAKE_CURRENT_SOURCE_DIR}/cpp/outside_project")
add_dependencies(client_test shardplan)  # Installing needs every binary.

shardplan_add_test(cli_test
  SOURCES cli/cli_cost_test.cc cli/cli_file_test.cc cli/cli_test.cc cli/cli_text_test.cc
  LIBRARIES shardplan_client_test_support shardplan_cli_text)
target_compile_definitions(cli_test PRIVATE
  SHARDPLAN_CLI_PATH="$<TARGET_FILE:shardplan>"
  SHARDPLAN_EXAMPLES="${PROJECT_SOURCE_DIR}/examples")
add_dependencies(cli_test shardplan)

# The C++ client's side of the replica tests, which pytest runs.
add_executable(steady_caller ../server/serving/steady_caller.cc)
target_link_libraries(steady_caller PRIVATE shardplan_cli_connect absl::flags_parse)
target_compile_options(steady_caller PRIVATE -O0)
set_target_properties(steady_caller PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
