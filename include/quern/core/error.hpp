// The exceptions that quern throws. A message names the op and shapes, or the file and place, and what to do.
#pragma once

#include <concepts>
#include <initializer_list>
#include <ostream>
#include <sstream>
#include <stdexcept>
#include <string>

namespace quern {

/// The base of every exception that quern throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The caller's arguments or files are wrong. Nothing has been changed.
class InputError : public Error {
 public:
  using Error::Error;
};

/// The system failed a valid request, such as a write to a full disk.
class SystemError : public Error {
 public:
  using Error::Error;
};

/// The machine has no device that the backend can use, or no driver for it.
class NoDeviceError : public SystemError {
 public:
  using SystemError::SystemError;
};

/// A backend could not get memory, or would pass its cap.
class OutOfMemoryError : public Error {
 public:
  using Error::Error;
};

namespace detail {

template <class T>
concept Printable = requires(std::ostream& stream, const T& value) { stream << value; };

/// A reference to a printable value of any type, so that the code that joins a message is compiled once.
class MessagePart {
 public:
  using Manipulator = std::ios_base&(std::ios_base&);

  template <Printable T>
  MessagePart(const T& value) : value_(&value), print_(print<T>) {}
  MessagePart(const char* text) : value_(text), print_(print_text) {}
  MessagePart(Manipulator* manipulator) : value_(reinterpret_cast<void*>(manipulator)), print_(apply) {}

  void print_to(std::ostream& stream) const { print_(stream, value_); }

 private:
  template <Printable T>
  static void print(std::ostream& stream, const void* value) {
    if constexpr (requires { T::error_handler_t::replace; }) {
      // JSON's own operator throws on text that is not UTF-8, which a GGUF file's metadata may hold.
      stream << static_cast<const T*>(value)->dump(-1, ' ', false, T::error_handler_t::replace);
    } else {
      stream << *static_cast<const T*>(value);
    }
  }
  static void print_text(std::ostream& stream, const void* text) { stream << static_cast<const char*>(text); }
  static void apply(std::ostream& stream, const void* manipulator) {
    stream << reinterpret_cast<Manipulator*>(const_cast<void*>(manipulator));
  }

  const void* value_;
  void (*print_)(std::ostream&, const void*);
};

[[gnu::noinline]] inline std::string join_message(std::initializer_list<MessagePart> parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  for (const MessagePart& part : parts) part.print_to(stream);
  return stream.str();
}

template <std::derived_from<Error> Exception>
[[noreturn, gnu::cold, gnu::noinline]] void throw_message(std::initializer_list<MessagePart> parts) {
  throw Exception(join_message(parts));
}

// These three are always inlined, since nearly every call has its own list of types and would get its own function.

/// The parts, printed one after another, whatever the program's locale.
template <Printable... Parts>
[[gnu::always_inline]] inline std::string message(const Parts&... parts) {
  return join_message({parts...});
}

template <std::derived_from<Error> Exception = InputError, Printable... Parts>
[[noreturn, gnu::always_inline]] inline void fail(const Parts&... parts) {
  throw_message<Exception>({parts...});
}

/// Throws an InputError made of the parts unless the condition holds.
template <Printable... Parts>
[[gnu::always_inline]] inline void require(bool condition, const Parts&... parts) {
  if (!condition) throw_message<InputError>({parts...});
}

}  // namespace detail
}  // namespace quern
