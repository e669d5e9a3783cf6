// The commands of the CLI. To add one, define it in a file of its own, declare
// it here, and list it in main.cc.
#ifndef SHARDPLAN_CLIENT_CLI_COMMAND_H_
#define SHARDPLAN_CLIENT_CLI_COMMAND_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "shardplan/client.h"

namespace shardplan::cli {

struct Invocation {
  const Client& client;
  // What follows the command's name, less the flags.
  absl::Span<const std::string> arguments;
  bool json;
};

struct Command {
  absl::string_view name;
  // One line, for the list of commands.
  absl::string_view summary;
  // The body of `shardplan NAME --help`.
  std::string help;
  // The flags that it reads, besides the common ones. Others are refused.
  // Where commands mean different things by --NAME, one defines COMMAND_NAME.
  std::vector<absl::string_view> flags;
  // Prints to standard output. The caller reports a returned error.
  absl::Status (*run)(const Invocation&);
  // Whether it asks about the server itself, so that a private one will not do.
  bool is_about_server = false;
};

Command InferCommand();
Command StrategiesCommand();
Command ReshardCommand();
Command JobCommand();
Command PlanCommand();
Command LocateCommand();
Command RulesCommand();
Command InfoCommand();
Command HealthCommand();

// For the help of commands that take tensors.
inline constexpr absl::string_view kTensorHelp = R"(
Tensors (quote them from the shell):
  64x128                    every process holds all of it
  64x128[dp,-]              dim 0 is cut over mesh dim dp, dim 1 is whole
  64x128[0,-]               mesh dims by index, as on an unnamed mesh
  64x128[dp+tp,-]           cut over dp, and each piece again over tp
  64x128[dp,-] sum(tp)      a pending sum; also avg, max, min, prod, any, all
  int64:?x128[dp,-]         a dtype (else float32) and an unknown size
  scalar                    no dims
  absent                    an optional operand that is not given
)";

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_COMMAND_H_
