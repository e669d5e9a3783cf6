# How placements are read and written as text.
add_library(shardplan_cli_text STATIC
  answer_text.cc
  block_grid.cc
  field_text.cc
  job_text.cc
  json.cc
  json_position.cc
  notation_format.cc
  notation_parse.cc
  one_line_request.cc
  pipeline_text.cc
  plan_text.cc
  quantity.cc
  request_file.cc
  rule_lookup.cc
  slips.cc
  summary_text.cc
  terminal.cc)
target_include_directories(shardplan_cli_text PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(shardplan_cli_text
  PUBLIC shardplan::proto shardplan_base absl::function_ref
  PRIVATE absl::cleanup absl::str_format)

# The flags that make a client.
add_library(shardplan_cli_connect STATIC connect.cc private_server.cc)
target_link_libraries(shardplan_cli_connect PUBLIC shardplan::client shardplan_cli_text absl::flags)

include(report_template.cmake)

add_executable(shardplan
  batching.cc
  flags.cc
  health_command.cc
  infer_command.cc
  info_command.cc
  job_command.cc
  job_flags.cc
  locate_command.cc
  main.cc
  output_flags.cc
  plan_command.cc
  plan_html.cc
  request_flags.cc
  reshard_command.cc
  rules_command.cc
  step_flags.cc
  strategies_command.cc)
target_compile_definitions(shardplan PRIVATE SHARDPLAN_VERSION="${PROJECT_VERSION}")
target_link_libraries(shardplan PRIVATE
  shardplan_cli_connect absl::flags_parse absl::flags_usage)
set_source_files_properties(plan_html.cc PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR})

install(TARGETS shardplan)
