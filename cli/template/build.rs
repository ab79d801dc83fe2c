fn main() {
    let link = std::env::var("DEP_BOOT_LINK").expect("`boot` is a dependency");
    println!("cargo::rustc-link-arg-bins={link}");
}
