#include "client/cli/private_server.h"

#include <netinet/in.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "core/base/status_macros.h"

namespace shardplan::cli {
namespace {

constexpr char kProgram[] = "shardplan-server";
constexpr timeval kProbeTimeout = {.tv_sec = 1};
constexpr timeval kStartTimeout = {.tv_sec = 30};

std::string ServerProgram() {
  std::error_code error;
  const std::filesystem::path beside =
      std::filesystem::read_symlink("/proc/self/exe", error)
          .replace_filename(kProgram);
  return !error && access(beside.c_str(), X_OK) == 0 ? beside.string()
                                                     : kProgram;
}

absl::StatusOr<pid_t> Spawn(int output) {
  std::string program = ServerProgram();
  std::string flag = absl::StrCat("--private_to=", getpid());
  char* const arguments[] = {program.data(), flag.data(), nullptr};
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  for (const int file : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    posix_spawn_file_actions_adddup2(&files, output, file);
  }
  pid_t pid = 0;
  const int error =
      posix_spawnp(&pid, program.c_str(), &files, nullptr, arguments, environ);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) return absl::ErrnoToStatus(error, program);
  return pid;
}

}  // namespace

bool IsListening(uint16_t port) {
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  if (probe < 0) return false;
  setsockopt(probe, SOL_SOCKET, SO_SNDTIMEO, &kProbeTimeout, sizeof(timeval));
  const sockaddr_in address = {.sin_family = AF_INET,
                               .sin_port = htons(port),
                               .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const int result = connect(probe, reinterpret_cast<const sockaddr*>(&address),
                             sizeof(address));
  close(probe);
  return result == 0;
}

absl::StatusOr<std::unique_ptr<PrivateServer>> PrivateServer::Start() {
  // Unlike a pipe, a socket can be read with a timeout.
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
    return absl::ErrnoToStatus(errno, "socketpair");
  }
  setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &kStartTimeout, sizeof(timeval));
  std::unique_ptr<PrivateServer> server(new PrivateServer(ends[0]));
  const absl::StatusOr<pid_t> pid = Spawn(ends[1]);
  close(ends[1]);
  ASSIGN_OR_RETURN(server->pid_, pid);
  RETURN_IF_ERROR(server->WaitUntilReady());
  return server;
}

absl::Status PrivateServer::WaitUntilReady() {
  constexpr char kReady[] = " listening on unix:";
  std::string said;
  while (true) {
    char buffer[256];
    const ssize_t size = read(output_, buffer, sizeof(buffer));
    if (size < 0 && errno == EINTR) continue;
    if (size < 0) {
      kill(pid_, SIGKILL);
      return absl::UnavailableError(absl::StrCat(
          kProgram, " was not ready within ", kStartTimeout.tv_sec, " s"));
    }
    if (size == 0) break;
    said.append(buffer, size);
    const size_t ready = said.find(kReady);
    if (const size_t end = said.find('\n', ready); end != std::string::npos) {
      socket_path_ = said.substr(0, end).substr(ready + sizeof(kReady) - 1);
      return absl::OkStatus();
    }
  }
  return absl::UnavailableError(
      said.empty() ? absl::StrCat(kProgram, " ended without a word")
                   : absl::StrReplaceAll(absl::StripAsciiWhitespace(said),
                                         {{"\n", " "}}));
}

absl::Status PrivateServer::CheckRunning() const {
  siginfo_t end = {};
  waitid(P_PID, pid_, &end, WEXITED | WNOHANG | WNOWAIT);
  if (end.si_pid == 0) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("the private server ",
                                             end.si_code == CLD_EXITED
                                                 ? "exited with status "
                                                 : "was killed by signal ",
                                             end.si_status));
}

PrivateServer::~PrivateServer() {
  int status = 0;
  if (pid_ != 0) {
    kill(pid_, SIGTERM);
    waitpid(pid_, &status, 0);
  }
  close(output_);
  // A server that was killed could not do this itself.
  if (WIFSIGNALED(status)) {
    unlink(socket_path_.c_str());
    rmdir(std::filesystem::path(socket_path_).parent_path().c_str());
  }
}

}  // namespace shardplan::cli
