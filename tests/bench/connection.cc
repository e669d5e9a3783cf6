#include "tests/bench/connection.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <nghttp2/nghttp2.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <iterator>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace shardplan::bench {
namespace {

// Before each message: a compression flag, and its length in big-endian.
constexpr size_t kPrefixBytes = 5;
// So wide that flow control never holds a reply back.
constexpr int32_t kWindowBytes = 1 << 30;

absl::string_view Text(const uint8_t* bytes, size_t size) {
  return {reinterpret_cast<const char*>(bytes), size};
}

nghttp2_nv Header(absl::string_view name, absl::string_view value) {
  const auto bytes = [](absl::string_view text) {
    return reinterpret_cast<uint8_t*>(const_cast<char*>(text.data()));
  };
  return {bytes(name), bytes(value), name.size(), value.size(),
          NGHTTP2_NV_FLAG_NONE};
}

absl::Status Http2Error(ssize_t code) {
  return absl::InternalError(nghttp2_strerror(static_cast<int>(code)));
}

}  // namespace

// What nghttp2 calls, with the connection as its last argument.
struct Connection::Callbacks {
  static Call& CallOf(void* connection, int32_t stream) {
    return static_cast<Connection*>(connection)->calls_[stream];
  }

  static ssize_t ReadRequest(nghttp2_session* /*session*/, int32_t stream,
                             uint8_t* buffer, size_t size, uint32_t* flags,
                             nghttp2_data_source* /*source*/,
                             void* connection) {
    Call& call = CallOf(connection, stream);
    const size_t copied = call.request.copy(reinterpret_cast<char*>(buffer),
                                            size, call.sent_bytes);
    call.sent_bytes += copied;
    if (call.sent_bytes == call.request.size()) *flags |= NGHTTP2_DATA_FLAG_EOF;
    return static_cast<ssize_t>(copied);
  }

  static int OnHeader(nghttp2_session* /*session*/, const nghttp2_frame* frame,
                      const uint8_t* name, size_t name_size,
                      const uint8_t* value, size_t value_size,
                      uint8_t /*flags*/, void* connection) {
    Call& call = CallOf(connection, frame->hd.stream_id);
    if (Text(name, name_size) == "grpc-status") {
      absl::StrAppend(&call.grpc_status, Text(value, value_size));
    } else if (Text(name, name_size) == "grpc-message") {
      absl::StrAppend(&call.grpc_message, Text(value, value_size));
    }
    return 0;
  }

  static int OnData(nghttp2_session* /*session*/, uint8_t /*flags*/,
                    int32_t stream, const uint8_t* bytes, size_t size,
                    void* connection) {
    absl::StrAppend(&CallOf(connection, stream).reply, Text(bytes, size));
    return 0;
  }

  static int OnClose(nghttp2_session* /*session*/, int32_t stream,
                     uint32_t /*error*/, void* connection) {
    Connection& self = *static_cast<Connection*>(connection);
    const Call call = std::move(self.calls_[stream]);
    self.calls_.erase(stream);
    if (call.grpc_status == "0" && call.reply.size() >= kPrefixBytes) {
      self.on_reply_(self, absl::string_view(call.reply).substr(kPrefixBytes));
    } else {
      self.on_reply_(self, absl::InternalError(absl::StrCat(
                               self.path_, " failed with gRPC status '",
                               call.grpc_status, "': ", call.grpc_message)));
    }
    return 0;
  }
};

Connection::Connection(std::string path, OnReply on_reply)
    : path_(std::move(path)), on_reply_(std::move(on_reply)) {
  nghttp2_session_callbacks* callbacks = nullptr;
  nghttp2_session_callbacks_new(&callbacks);
  nghttp2_session_callbacks_set_on_header_callback(callbacks,
                                                   Callbacks::OnHeader);
  nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks,
                                                            Callbacks::OnData);
  nghttp2_session_callbacks_set_on_stream_close_callback(callbacks,
                                                         Callbacks::OnClose);
  nghttp2_session_client_new(&session_, callbacks, this);
  nghttp2_session_callbacks_del(callbacks);

  const nghttp2_settings_entry window = {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE,
                                         kWindowBytes};
  nghttp2_submit_settings(session_, NGHTTP2_FLAG_NONE, &window, 1);
  nghttp2_session_set_local_window_size(session_, NGHTTP2_FLAG_NONE,
                                        /*stream_id=*/0, kWindowBytes);
}

Connection::~Connection() {
  nghttp2_session_del(session_);
  if (socket_ >= 0) close(socket_);
}

absl::Status Connection::Open(absl::string_view address) {
  absl::string_view port_text = address;
  int port = 0;
  if (!absl::ConsumePrefix(&port_text, "127.0.0.1:") ||
      !absl::SimpleAtoi(port_text, &port)) {
    return absl::InvalidArgumentError(
        absl::StrCat("got ", address, ", but expected 127.0.0.1:PORT"));
  }
  const sockaddr_in peer = {.sin_family = AF_INET,
                            .sin_port = htons(port),
                            .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const int on = 1;
  socket_ = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (socket_ < 0 ||
      setsockopt(socket_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) != 0 ||
      connect(socket_, reinterpret_cast<const sockaddr*>(&peer),
              sizeof(peer)) != 0) {
    return absl::ErrnoToStatus(errno, "cannot connect to the server");
  }
  return absl::OkStatus();
}

void Connection::StartCall(absl::string_view request) {
  const nghttp2_nv headers[] = {Header(":method", "POST"),
                                Header(":scheme", "http"),
                                Header(":authority", "localhost"),
                                Header(":path", path_),
                                Header("content-type", "application/grpc"),
                                Header("te", "trailers")};
  const nghttp2_data_provider body = {.read_callback = Callbacks::ReadRequest};
  const int32_t stream = nghttp2_submit_request(
      session_, nullptr, headers, std::size(headers), &body, nullptr);
  if (stream < 0) return on_reply_(*this, Http2Error(stream));
  std::string& bytes = calls_[stream].request;
  for (const int shift : {32, 24, 16, 8, 0}) {
    bytes.push_back(static_cast<char>(uint64_t{request.size()} >> shift));
  }
  absl::StrAppend(&bytes, request);
}

absl::Status Connection::Flush() {
  std::string queued;
  const uint8_t* bytes = nullptr;
  while (const ssize_t size = nghttp2_session_mem_send(session_, &bytes)) {
    if (size < 0) return Http2Error(size);
    absl::StrAppend(&queued, Text(bytes, size));
  }
  for (absl::string_view rest = queued; !rest.empty();) {
    const ssize_t size = TEMP_FAILURE_RETRY(
        send(socket_, rest.data(), rest.size(), MSG_NOSIGNAL));
    if (size < 0) return absl::ErrnoToStatus(errno, "cannot send a call");
    rest.remove_prefix(size);
  }
  return absl::OkStatus();
}

absl::Status Connection::Receive() {
  uint8_t bytes[1 << 16];
  const ssize_t size = TEMP_FAILURE_RETRY(read(socket_, bytes, sizeof(bytes)));
  if (size < 0) return absl::ErrnoToStatus(errno, "cannot read a reply");
  if (size == 0) return absl::UnavailableError("the server hung up");
  const ssize_t taken = nghttp2_session_mem_recv(session_, bytes, size);
  return taken < 0 ? Http2Error(taken) : absl::OkStatus();
}

}  // namespace shardplan::bench
