// Splits a schema into tokens.
#pragma once

#include <string>
#include <string_view>

namespace ferrule::schema {

/// Every method skips white space first.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text) {}

  /// The next character, or 0 at the end.
  char peek();
  bool atEnd();
  bool atName();
  bool accept(std::string_view symbol);
  void expect(std::string_view symbol);

  /// `what` is for the message: "an argument's name".
  std::string name(std::string_view what);
  /// Digits with an optional minus, point and exponent.
  std::string_view number();
  /// The bytes that a quoted string stands for.
  std::string quoted();

  /// Throw InvalidInput, with the column.
  [[noreturn]] void fail(std::string_view problem) const;
  [[noreturn]] void failExpecting(std::string_view what);

 private:
  char current() const { return at_ < text_.size() ? text_[at_] : '\0'; }
  size_t skipDigits();
  char escaped();

  std::string_view text_;
  size_t at_ = 0;
};

/// The reverse of `Scanner::quoted`, in printable ASCII.
std::string quote(std::string_view bytes);

}  // namespace ferrule::schema
