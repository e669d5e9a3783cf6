// Runs a program from a test and collects what it prints.
#ifndef SHARDPLAN_TESTS_SUPPORT_SUBPROCESS_H_
#define SHARDPLAN_TESTS_SUPPORT_SUBPROCESS_H_

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace shardplan {

// How a process ended.
struct ProcessResult {
  int exit_code = -1;  // -1 if a signal ended it.
  int signal = 0;      // 0 if it exited.
  std::string out;     // Standard output, less the lines taken by ReadLine.
  std::string err;     // Standard error.
};

// A child process. It is killed when this object is destroyed or the thread
// that started it ends, so a crashed test leaves nothing running.
class Subprocess {
 public:
  // Runs argv[0], looked up in PATH, with `input` as its standard input. A
  // program that cannot be run exits with 127.
  static absl::StatusOr<std::unique_ptr<Subprocess>> Start(
      const std::vector<std::string>& argv, absl::string_view input = "");

  Subprocess(const Subprocess&) = delete;
  Subprocess& operator=(const Subprocess&) = delete;
  ~Subprocess();

  pid_t pid() const { return pid_; }

  // Waits for the next line of standard output, and returns it without its
  // newline. Returns nothing once the output is closed.
  std::optional<std::string> ReadLine();

  // Does nothing after Wait.
  void Signal(int signal);

  // Waits for the process to end. May be called again.
  const ProcessResult& Wait();

 private:
  Subprocess() = default;

  // Appends to result_.out; false at the end of the output.
  bool ReadSomeOutput();

  pid_t pid_ = -1;
  bool running_ = false;
  int out_pipe_ = -1;
  int err_file_ = -1;
  ProcessResult result_;
};

// Runs a program to its end. If it cannot start, `err` says why.
ProcessResult RunProcess(const std::vector<std::string>& argv,
                         absl::string_view input = "");

}  // namespace shardplan

#endif  // SHARDPLAN_TESTS_SUPPORT_SUBPROCESS_H_
