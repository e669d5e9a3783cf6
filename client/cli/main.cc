// The shardplan command: checks the command line and runs one Command.
#include <algorithm>
#include <iostream>
#include <iterator>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/flags/commandlineflag.h"
#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/reflection.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "client/cli/command.h"
#include "client/cli/connect.h"
#include "client/cli/flags.h"
#include "client/cli/notation.h"
#include "client/cli/terminal.h"
#include "core/base/status_macros.h"

namespace shardplan::cli {
namespace {

using Commands = std::vector<Command>;

Commands AllCommands() {
  return {JobCommand(),        PlanCommand(),    InferCommand(),
          StrategiesCommand(), ReshardCommand(), LocateCommand(),
          RulesCommand(),      InfoCommand(),    HealthCommand()};
}

const Command* FindCommand(const Commands& commands, absl::string_view name) {
  for (const Command& command : commands) {
    if (command.name == name) return &command;
  }
  return nullptr;
}

// The first command among `words`, or null.
const Command* FirstCommand(const Commands& commands,
                            absl::Span<const std::string> words) {
  for (const std::string& word : words) {
    if (const Command* command = FindCommand(commands, word)) return command;
  }
  return nullptr;
}

std::string FlagsHelp(std::vector<absl::string_view> names) {
  names.emplace_back("json");
  absl::c_copy(kConnectionFlags, std::back_inserter(names));
  Table rows;
  for (const absl::string_view name : names) {
    const absl::CommandLineFlag& flag = *absl::FindCommandLineFlag(name);
    std::string help = flag.Help();
    if (!flag.IsOfType<bool>() && !flag.DefaultValue().empty()) {
      absl::StrAppend(&help, " (default ", flag.DefaultValue(), ")");
    }
    rows.push_back({AsTyped(name), help});
  }
  return absl::StrCat("\nFlags:\n", FormatTable(rows, "  "));
}

// The help of the first command among `words`, or else the overview.
std::string Help(const Commands& commands,
                 absl::Span<const std::string> words) {
  if (const Command* command = FirstCommand(commands, words)) {
    return absl::StrCat("shardplan ", command->name, ": ", command->summary,
                        "\n\n", command->help, FlagsHelp(command->flags));
  }
  Table rows;
  for (const Command& command : commands) {
    rows.push_back({std::string{command.name}, std::string{command.summary}});
  }
  return absl::StrCat(
      "shardplan chooses layouts for training jobs, and places tensors on a "
      "process mesh.\n\nUsage:\n  shardplan COMMAND [ARGUMENT...] [FLAG...]\n"
      "  shardplan COMMAND --help\n  shardplan --version\n\nCommands:\n",
      FormatTable(rows, "  "), FlagsHelp({}));
}

// Abseil's own --help lists every flag by source file, and exits with 1.
bool WantsHelp(absl::Span<const std::string> words) {
  return absl::c_linear_search(words, "--help") ||
         absl::c_linear_search(words, "-h");
}

// Runs before abseil, which echoes a bad flag as it is, and Protobuf, whose
// strings must be UTF-8.
absl::Status CheckPrintable(absl::Span<const std::string> words) {
  for (const std::string& word : words) {
    const size_t bytes = PrintablePrefixBytes(word);
    if (bytes == word.size()) continue;
    return At(ArgumentPosition(word, bytes),
              absl::InvalidArgumentError(
                  "expected UTF-8 text without control characters"));
  }
  return absl::OkStatus();
}

absl::Status CheckFlags(const Commands& commands, const Command& command) {
  for (const Command& other : commands) {
    for (const absl::string_view name : other.flags) {
      const absl::CommandLineFlag& flag = *absl::FindCommandLineFlag(name);
      if (flag.CurrentValue() != flag.DefaultValue() &&
          !absl::c_linear_search(command.flags, name)) {
        return absl::InvalidArgumentError(
            absl::StrCat(command.name, " does not take --", name));
      }
    }
  }
  return absl::OkStatus();
}

// What trainers call the flags that follow.
constexpr std::pair<absl::string_view, absl::string_view> kAliases[] = {
    {"dp", "data"},         {"tp", "tensor"}, {"cp", "context"},
    {"pp", "job_pipeline"}, {"ep", "expert"}, {"gpus", "devices"}};

// A flag as abseil wants it: not as an alias, with underscores for the dashes
// in its name, with the name of a command that has its own, and with a value if
// it is a switch that can also be left unset.
std::string Respelled(const std::string& word, const Command* command) {
  if (!absl::StartsWith(word, "--")) return word;
  const size_t end = std::min(word.find('='), word.size());
  std::string name = absl::StrReplaceAll(word.substr(2, end - 2), {{"-", "_"}});
  if (command != nullptr) {
    const std::string own = absl::StrCat(command->name, "_", name);
    if (absl::c_linear_search(command->flags, own)) name = own;
    for (const auto& [alias, meant] : kAliases) {
      if (name == alias && absl::c_linear_search(command->flags, meant))
        name = std::string{meant};
    }
  }
  const absl::CommandLineFlag* flag = absl::FindCommandLineFlag(name);
  if (flag == nullptr) return word;
  const bool is_bare_switch =
      end == word.size() && flag->IsOfType<std::optional<bool>>();
  return absl::StrCat("--", name, is_bare_switch ? "=true" : word.substr(end));
}

// The arguments that are not flags. Exits on a flag that abseil refuses.
std::vector<std::string> ParseFlags(char* program, const Command* command,
                                    std::vector<std::string> words) {
  std::vector<char*> argv = {program};
  bool flags_ended = false;
  for (std::string& word : words) {
    flags_ended |= word == "--";
    if (!flags_ended) word = Respelled(word, command);
    argv.push_back(word.data());
  }
  absl::SetProgramUsageMessage("see `shardplan --help`");
  absl::SetFlagsUsageConfig(
      {.version_string = [] { return "shardplan " SHARDPLAN_VERSION "\n"; }});
  const std::vector<char*> rest =
      absl::ParseCommandLine(static_cast<int>(argv.size()), argv.data());
  return {rest.begin() + 1, rest.end()};
}

absl::Status Run(int argc, char** argv) {
  const Commands commands = AllCommands();
  const std::vector<std::string> words(argv + 1, argv + argc);
  RETURN_IF_ERROR(CheckPrintable(words));
  if (WantsHelp(words)) {
    std::cout << Help(commands, words);
    return absl::OkStatus();
  }

  const std::vector<std::string> arguments =
      ParseFlags(argv[0], FirstCommand(commands, words), words);
  if (arguments.empty()) {
    std::cerr << Help(commands, {}) << "\n";
    return absl::InvalidArgumentError("no command given");
  }
  if (arguments[0] == "help") {
    std::cout << Help(commands, arguments);
    return absl::OkStatus();
  }
  const Command* command = FindCommand(commands, arguments[0]);
  if (command == nullptr) {
    return absl::InvalidArgumentError(absl::StrCat(
        "unknown command '", arguments[0], "'; see `shardplan --help`"));
  }
  RETURN_IF_ERROR(CheckFlags(commands, *command));

  const auto run = [&](const Client& client) {
    return command->run({.client = client,
                         .arguments = absl::MakeConstSpan(arguments).subspan(1),
                         .json = absl::GetFlag(FLAGS_json)});
  };
  return WithClient(run, command->is_about_server ? Fallback::kNone
                                                  : Fallback::kPrivateServer);
}

}  // namespace
}  // namespace shardplan::cli

int main(int argc, char** argv) {
  absl::Status status = shardplan::cli::Run(argc, argv);
  if (!std::cout.flush()) {
    status.Update(absl::DataLossError("cannot write to standard output"));
  }
  if (status.ok()) return 0;
  shardplan::cli::ReportError(status);
  return 1;
}
