#include "client/cli/output_flags.h"

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "client/cli/flags.h"
#include "client/cli/terminal.h"
#include "core/base/status_macros.h"

namespace shardplan::cli {
namespace {

absl::Status Error(const Output& output, absl::string_view message) {
  return At(absl::StrCat("--", output.flag, "=", FlagText(output.flag)),
            absl::InvalidArgumentError(message));
}

// Neither file need exist.
bool IsSameFile(const std::string& a, const std::string& b) {
  namespace fs = std::filesystem;
  if (a.empty() || b.empty() || a == "-" || b == "-") return false;
  std::error_code ignored;
  return fs::equivalent(a, b, ignored) ||
         fs::absolute(a, ignored).lexically_normal() ==
             fs::absolute(b, ignored).lexically_normal();
}

absl::Status Write(const Output& output) {
  const std::string out = FlagText(output.flag);
  if (out.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string text, output.text());
  if (out == "-") {
    std::cout << text;
    return absl::OkStatus();
  }
  std::ofstream file(out, std::ios::binary);
  if (file << text) file.close();
  if (file) return absl::OkStatus();
  return Error(output, absl::StrCat("cannot write: ", std::strerror(errno)));
}

}  // namespace

absl::Status CheckOutputs(absl::Span<const Output> outputs,
                          const std::string& input, bool json) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::string out = FlagText(outputs[i].flag);
    if (out == "-" && json) {
      return Error(outputs[i], "--json takes standard output too; name a file");
    }
    if (IsSameFile(out, input)) {
      return Error(outputs[i],
                   absl::StrCat(outputs[i].what, " would replace the request"));
    }
    for (const Output& earlier : outputs.first(i)) {
      const std::string other = FlagText(earlier.flag);
      if (IsSameFile(out, other) || (out == "-" && other == "-")) {
        return Error(outputs[i],
                     absl::StrCat("--", earlier.flag, " writes there too"));
      }
    }
  }
  return absl::OkStatus();
}

absl::Status WriteOutputs(absl::Span<const Output> outputs,
                          absl::FunctionRef<std::string()> summary) {
  if (absl::c_none_of(outputs, [](const Output& output) {
        return FlagText(output.flag) == "-";
      })) {
    std::cout << summary();
  }
  absl::Status status;
  for (const Output& output : outputs) status.Update(Write(output));
  return status;
}

}  // namespace shardplan::cli
