#include <algorithm>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "client/cli/command.h"
#include "client/cli/json.h"
#include "client/cli/terminal.h"
#include "core/base/status_macros.h"

namespace shardplan::cli {
namespace {

absl::Status Info(const Invocation& call) {
  if (!call.arguments.empty()) {
    return absl::InvalidArgumentError("info takes no arguments");
  }
  ASSIGN_OR_RETURN(const v1::GetServerInfoResponse info,
                   call.client.GetServerInfo());
  if (call.json) {
    std::cout << ToJson(info) << "\n";
    return absl::OkStatus();
  }
  Table limits;
  for (const auto& [name, value] : info.limits()) {
    limits.push_back({name, absl::StrCat(value)});
  }
  std::sort(limits.begin(), limits.end());
  std::cout << "shardplan-server " << Printable(info.version()) << "\n"
            << FormatTable(limits, "  ");
  return absl::OkStatus();
}

}  // namespace

Command InfoCommand() {
  return {.name = "info",
          .summary = "show the server's version and limits",
          .help = "Usage:\n  shardplan info\n",
          .run = Info,
          .is_about_server = true};
}

}  // namespace shardplan::cli
