#include "tests/support/server_process.h"

#include <csignal>
#include <iostream>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace shardplan {
namespace {

// The word of `line` that follows `marker`, or "".
std::string WordAfter(absl::string_view line, absl::string_view marker) {
  const std::pair<absl::string_view, absl::string_view> halves =
      absl::StrSplit(line, marker);
  return std::string{
      halves.second.substr(0, halves.second.find_first_of(", "))};
}

}  // namespace

std::string ServerProcess::Path() { return SHARDPLAN_SERVER_PATH; }

absl::StatusOr<std::unique_ptr<ServerProcess>> ServerProcess::Start(
    const std::vector<std::string>& flags) {
  std::vector<std::string> argv = {Path(), "--listen=127.0.0.1:0",
                                   "--metrics_listen=127.0.0.1:0"};
  argv.insert(argv.end(), flags.begin(), flags.end());
  auto process = Subprocess::Start(argv);
  if (!process.ok()) return process.status();

  const std::optional<std::string> ready = (*process)->ReadLine();
  if (!ready) {
    const ProcessResult& result = (*process)->Wait();
    return absl::UnavailableError(absl::StrCat(
        Path(), " exited with code ", result.exit_code, ": ", result.err));
  }
  std::unique_ptr<ServerProcess> server(new ServerProcess(*std::move(process)));
  server->address_ = WordAfter(*ready, " listening on ");
  server->metrics_address_ = WordAfter(*ready, " metrics on ");
  if (server->address_.empty() || server->metrics_address_.empty()) {
    return absl::InternalError(absl::StrCat("unexpected first line: ", *ready));
  }
  return server;
}

int ServerProcess::Stop() {
  process_->Signal(SIGTERM);
  const ProcessResult& result = process_->Wait();
  // A sanitizer's report would otherwise be lost with the server.
  if (result.exit_code != 0) std::cerr << result.err;
  return result.exit_code;
}

}  // namespace shardplan
