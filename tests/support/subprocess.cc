#include "tests/support/subprocess.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"

namespace shardplan {
namespace {

bool AppendSome(int fd, std::string& text) {
  char buffer[1 << 16];
  const ssize_t bytes = TEMP_FAILURE_RETRY(read(fd, buffer, sizeof buffer));
  if (bytes <= 0) return false;
  text.append(buffer, bytes);
  return true;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Subprocess>> Subprocess::Start(
    const std::vector<std::string>& argv, absl::string_view input) {
  std::unique_ptr<Subprocess> child(new Subprocess);

  // Input and errors go through memory files, which never fill up, so the one
  // pipe cannot deadlock.
  const int in_file = memfd_create("stdin", MFD_CLOEXEC);
  const absl::Cleanup close_input = [in_file] { close(in_file); };
  child->err_file_ = memfd_create("stderr", MFD_CLOEXEC);
  int out_pipe[2];
  if (in_file < 0 || child->err_file_ < 0 ||
      pwrite(in_file, input.data(), input.size(), 0) != std::ssize(input) ||
      pipe2(out_pipe, O_CLOEXEC) != 0) {
    return absl::ErrnoToStatus(errno, "cannot make the child's streams");
  }
  child->out_pipe_ = out_pipe[0];
  const absl::Cleanup close_write_end = [&out_pipe] { close(out_pipe[1]); };

  // The child of a threaded process must not allocate before exec.
  std::vector<char*> words;
  words.reserve(argv.size() + 1);
  for (const std::string& word : argv) {
    words.push_back(const_cast<char*>(word.c_str()));
  }
  words.push_back(nullptr);

  const pid_t parent = getpid();
  child->pid_ = fork();
  if (child->pid_ < 0) return absl::ErrnoToStatus(errno, "cannot fork");
  if (child->pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() == parent) {
      dup2(in_file, STDIN_FILENO);
      dup2(out_pipe[1], STDOUT_FILENO);
      dup2(child->err_file_, STDERR_FILENO);
      execvp(words[0], words.data());
    }
    _exit(127);
  }
  child->running_ = true;
  return child;
}

Subprocess::~Subprocess() {
  if (running_) {
    Signal(SIGKILL);
    TEMP_FAILURE_RETRY(waitpid(pid_, nullptr, 0));
  }
  close(out_pipe_);
  close(err_file_);
}

bool Subprocess::ReadSomeOutput() { return AppendSome(out_pipe_, result_.out); }

std::optional<std::string> Subprocess::ReadLine() {
  size_t end = 0;
  while ((end = result_.out.find('\n')) == std::string::npos) {
    if (!ReadSomeOutput()) return std::nullopt;
  }
  std::string line = result_.out.substr(0, end);
  result_.out.erase(0, end + 1);
  return line;
}

void Subprocess::Signal(int signal) {
  if (running_) kill(pid_, signal);
}

const ProcessResult& Subprocess::Wait() {
  if (!running_) return result_;
  while (ReadSomeOutput()) {
  }
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pid_, &status, 0));
  running_ = false;
  if (WIFEXITED(status)) result_.exit_code = WEXITSTATUS(status);
  if (WIFSIGNALED(status)) result_.signal = WTERMSIG(status);
  lseek(err_file_, 0, SEEK_SET);
  while (AppendSome(err_file_, result_.err)) {
  }
  return result_;
}

ProcessResult RunProcess(const std::vector<std::string>& argv,
                         absl::string_view input) {
  const auto child = Subprocess::Start(argv, input);
  if (!child.ok()) return {.err = child.status().ToString()};
  return (*child)->Wait();
}

}  // namespace shardplan
