"""Sources in which a line says who owns it: `@A.m` a method, `@f` a function, `@A.` a class,
`@file` the file alone, and `@none` nobody. A mark stands in a comment at the end of its line.
"""

import re

GO = """\
//go:build linux // @file
package p // @file
import "fmt" // @file
// Server serves. // @none
type Server[T any] struct { // @Server.
    port int // @Server.
}
type (
    ID int // @ID.
    Reader interface { // @Reader.
        Read() error // @Reader.Read
    }
)
func (s *Server[T]) Start() { // @Server.Start
    /* a // @none
       b */ // @none
    /* a */ run() // @Server.Start
    go func() {
        fmt.Println(`
// text // @Server.Start
`)
    }()
}
func (Elsewhere) String() string { return "" } // @Elsewhere.String
func Map[T any](x T) T { // @Map
    type local struct{} // @Map
    return x
}
var hook = func() { // @hook
}
var limit = 3 // @file
"""

JAVASCRIPT = """\
import a from "a"; // @file
const b = require("b"); // @file
const names = users.map(user => user.name); // @file
export async function load() { // @load
  // why // @none
  function inner() {} // @load
}
const arrow = x => // @arrow
  x + 1; // @arrow
var one = function () {}, // @one
    two = function* () {}; // @two
exports.parse = function () {}; // @parse
module.exports.format = () => {}; // @format
View.prototype.render = function render() {}; // @View.render
res.set = // @res.set
res.header = function () {}; // @res.set
const api = { // @api.
  retries: 3, // @api.
  get() {}, // @api.get
  "post": async () => {}, // @api.post
};
const settings = { retries: 3 }; // @file
module.exports = {
  helper() {}, // @helper
};
Object.assign(View.prototype, {
  hide() {}, // @View.hide
});
export default class Store extends Base { // @Store.
  size = 0; // @Store.
  onClick = () => {}; // @Store.onClick
  constructor() {} // @Store.constructor
  static get #secret() {} // @Store.#secret
}
const Button = memo(forwardRef((props) => { // @Button
  return <b>{props.text}</b>; // @Button
}));
defineGetter(req, "ip", function ip() {}); // @ip
app.get("/", () => {}); // @file
(function (root, factory) {
  root.lib = factory(); // @file
})(this, function () {
  function wrapped() {} // @wrapped
  return {
    exported: function () {}, // @exported
  };
});
!function () {
  function hidden() {} // @hidden
}.call(this);
"""

TYPESCRIPT = """\
export function pick(a: string): string; // @pick
export function pick(a: number): number; // @pick
export function pick(a: any) { // @pick
  return <string>a; // @pick
}
export interface Shape { // @Shape.
  sides: number; // @Shape.
  area(): number; // @Shape.area
}
export type Id = string; // @Id.
enum Colour { Red } // @Colour.
namespace A.B {
  export const inside = <T>(x: T) => x; // @inside
}
declare module "m" {
  function declared(): void; // @declared
}
@Component() // @file
export abstract class Widget<T> { // @Widget.
  @Input() // @Widget.
  draw(): void {} // @Widget.draw
  abstract size(): number; // @Widget.size
  private handle = (): void => {}; // @Widget.handle
}
const checked = (() => {}) satisfies Handler; // @checked
export default function () {} // @default
"""

JAVA = """\
package p; // @file
import java.util.List; // @file
@Deprecated // @file
public class Outer<T> { // @Outer.
  /** Doc. */ // @none
  private int size; // @Outer.
  Outer() {} // @Outer.Outer
  @Override // @Outer.
  public String toString() { // @Outer.toString
    return new Object() {
      String inner() { return ""; } // @Outer.toString
    }.inner();
  }
  void add(int a) {} // @Outer.add
  void add(String a) {} // @Outer.add
  static class Builder { // @Builder.
    Outer build() { return null; } // @Builder.build
  }
  static { init(); } // @Outer.
}
record Point(int x) { // @Point.
  Point {} // @Point.Point
}
enum Mode { // @Mode.
  FAST { // @Mode.
    int cost() { return 1; } // @Mode.cost
  };
  void reset() {} // @Mode.reset
}
interface Shape {
  int area(); // @Shape.area
}
"""

RUST = """\
use std::fmt; // @file
/// Doc. // @none
#[derive(Debug)] // @file
pub struct Stack<T> { // @Stack.
    items: Vec<T>, // @Stack.
}
impl<T> Stack<T> { // @Stack.
    #[inline] // @Stack.
    pub fn push(&mut self) { // @Stack.push
        use std::mem; // @file
        fn inner() {} // @Stack.push
    }
    #[cfg(test)] // @none
    fn peek(&self) {} // @none
}
impl<'a, T> Iterator for &'a mut crate::Stack<T> {
    type Item = T; // @Stack.
    fn next(&mut self) {} // @Stack.next
}
trait Shape {
    fn area(&self); // @Shape.area
}
impl Shape for (u8, u8) {
    fn area(&self) {} // @Shape.area
}
mod util { // @file
    pub async fn helper() {} // @helper
}
macro_rules! twice { // @twice
    () => {}; // @twice
}
#[cfg(not(test))]
fn real() {} // @real
#[cfg(any(test, unix))]
fn both() {} // @both
#[cfg(all(unix, test))] // @none
mod tests { // @none
    fn fixture() {} // @none
}
#[tokio::test]
async fn works() {} // @none
"""

C = """\
#include <stdio.h> // @file
#define TWICE(x) ((x) * 2) // @file
int declared(void); // @file
typedef struct { // @Point.
    int x; // @Point.
} Point;
struct node { int new; }; // @node.
static char * // @name
name(int class) { // @name
    /* why */ // @none
#include "table.inc" // @file
    return 0; // @name
}
#ifdef WIN
void nap(void) {} // @nap
#else
void nap(void) {} // @nap
#endif // @file
int (*handler(int signal))(void) { return 0; } // @handler
int old(a) // @old
    int a; // @old
{ return a; }
"""

MACRO_C = """\
#ifdef __cplusplus
extern "C" { // @file
#endif
EXPORT int WINAPI declared(void); // @file
EXPORT int WINAPI first(int a) { // @first
#ifdef A
    if (a) { // @first
#else
    if (!a) { // @first
#endif
        FOR_EACH(item, struct x *) { puts("}"); } // @first
        /* why { */ // @none
    }
}
#if WIDE
int second(long a) { // @second
#else
int second(int a) { // @second
#endif
    return a; // @second
}
#ifdef __cplusplus
}
#endif
"""

CPP = """\
namespace lib { namespace detail { // @file
template <class T> // @Box.
class Box : public Base { // @Box.
 public:
  Box() : size_(0) {} // @Box.Box
  ~Box() {} // @Box.~Box
  void declared(); // @Box.
  bool operator == (const Box &b) const { return true; } // @Box.operator==
  operator bool() const { return true; } // @Box.operator bool
  struct Part { // @Part.
    int &get() { return x; } // @Part.get
  };
  int size_; // @Box.
};
template <class T> // @Box.declared
void Box<T>::declared() { // @Box.declared
  auto f = [] { return 1; }; // @Box.declared
}
}}
int *lib::Other::operator()(int) { return 0; } // @Other.operator()
void lib::detail::loose() {} // @loose
extern "C" {
int plain(void) { return 0; } // @plain
}
extern "C" int single(void) { return 0; } // @single
enum class Mode { Fast }; // @Mode.
"""

MACRO_CPP = """\
LIB_BEGIN_NAMESPACE // @file
class LIB_API Lock : public Base { // @Lock.
  Q_OBJECT // @Lock.
 public:
  LIB_CONSTEXPR LIB_INLINE Lock(int a) : a_(a) {} // @Lock.Lock
  LIB_CONSTEXPR ~Lock() RELEASES(mu) {} // @Lock.~Lock
  template <class T, ENABLE_IF(is_int<T>::value)> // @Lock.get
  LIB_CONSTEXPR auto get(T t = {}) const -> int { // @Lock.get
    LIB_TRY { run(); } LIB_CATCH(...) {} // @Lock.get
  }
  int a_ GUARDED_BY(mu); // @Lock.
};
LIB_END_NAMESPACE
"""

SAMPLES = {
    "a.go": GO,
    "a.jsx": JAVASCRIPT,
    "a.ts": TYPESCRIPT,
    "A.java": JAVA,
    "a.rs": RUST,
    "a.c": C,
    "c.h": C,
    "macros.c": MACRO_C,
    "macros_c.h": MACRO_C,
    "a.cc": CPP,
    "cpp.h": CPP,
    "macros.hpp": MACRO_CPP,
    "macros_cpp.h": MACRO_CPP,
}


def marks(source):
    """The mark of each line that has one, by line number."""
    matches = (re.search(r"// @(.+?)\s*$", line) for line in source.split("\n"))
    return {number: match[1] for number, match in enumerate(matches, 1) if match}
