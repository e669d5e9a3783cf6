find_package(benchmark CONFIG REQUIRED)

# shardplan_add_bench(NAME SOURCES file... LIBRARIES target...)
function(shardplan_add_bench name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} EXCLUDE_FROM_ALL ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_dependencies(bench ${name})
endfunction()

add_custom_target(bench)

add_library(shardplan_request_mix STATIC EXCLUDE_FROM_ALL op_calls.cc request_mix.cc)
target_link_libraries(shardplan_request_mix PUBLIC shardplan_base shardplan_cli_text)

shardplan_add_bench(core_bench
  SOURCES core_bench.cc
  LIBRARIES shardplan_handlers shardplan_request_mix benchmark::benchmark)

shardplan_add_bench(echo_server SOURCES echo_server.cc LIBRARIES shardplan::proto)

# nghttp2 is linked by name, so that only this target needs it installed.
shardplan_add_bench(load_generator
  SOURCES connection.cc inference_loads.cc load.cc load_generator.cc
  LIBRARIES shardplan_request_mix nghttp2)

shardplan_add_bench(solver_bench
  SOURCES solver_bench.cc
  LIBRARIES shardplan_base shardplan_table_problem absl::str_format)
