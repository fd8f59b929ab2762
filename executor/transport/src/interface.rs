//! The network interface on which this process is reached from other hosts.

use crate::{Error, Result};
use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Debug)]
pub(crate) struct Interface {
    pub name: String,
    pub address: IpAddr,
}

impl Interface {
    pub fn chosen() -> Result<Interface> {
        let wish = std::env::var("NCCL_SOCKET_IFNAME").unwrap_or_default();
        choose(&list().map_err(Error::system("list the network interfaces"))?, wish.trim())
    }
}

/// `wish` is as NCCL reads it: prefixes between commas, after `^` to rule them out, and after `=` to
/// make them whole names.
fn choose(all: &[Interface], wish: &str) -> Result<Interface> {
    let (excludes, list) = wish.strip_prefix('^').map_or((wish.is_empty(), wish), |it| (true, it));
    let (exact, list) = list.strip_prefix('=').map_or((false, list), |it| (true, it));
    let words: Vec<_> = list.split(',').map(str::trim).filter(|it| !it.is_empty()).collect();
    let place = |it: &Interface| {
        words
            .iter()
            .position(|word| if exact { it.name == *word } else { it.name.starts_with(word) })
    };
    let preference = |it: &&Interface| {
        let is_bridge = ["docker", "virbr"].iter().any(|stem| it.name.starts_with(stem));
        let kind = (it.address.is_loopback(), is_bridge, !it.name.starts_with("ib"));
        (place(it), kind, it.address.is_ipv6())
    };
    let best = all.iter().filter(|it| place(it).is_some() != excludes).min_by_key(preference);
    best.cloned().ok_or_else(|| {
        let mut names: Vec<_> = all.iter().map(|it| it.name.as_str()).collect();
        names.sort_unstable();
        names.dedup();
        let names = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        Error::usage(format!(
            "no network interface fits NCCL_SOCKET_IFNAME=`{wish}`; those that are up are: {names}"
        ))
    })
}

/// Each address of each interface that is up. IPv6's link-local ones mean nothing to another host.
fn list() -> std::io::Result<Vec<Interface>> {
    let (mut first, mut found) = (std::ptr::null_mut(), Vec::new());
    // SAFETY: the list is read before it is freed, and each address as the type of its family.
    unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return Err(std::io::Error::last_os_error());
        }
        for entry in std::iter::successors(first.as_ref(), |it| it.ifa_next.as_ref()) {
            let address = match entry.ifa_addr.as_ref().map(|it| it.sa_family.into()) {
                _ if entry.ifa_flags & libc::IFF_RUNNING as u32 == 0 => continue,
                Some(libc::AF_INET) => {
                    let address = (*entry.ifa_addr.cast::<libc::sockaddr_in>()).sin_addr;
                    Ipv4Addr::from(address.s_addr.to_ne_bytes()).into()
                }
                Some(libc::AF_INET6) => {
                    Ipv6Addr::from((*entry.ifa_addr.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr)
                        .into()
                }
                _ => continue,
            };
            if !matches!(address, IpAddr::V6(it) if it.is_unicast_link_local()) {
                let name = CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned();
                found.push(Interface { name, address });
            }
        }
        libc::freeifaddrs(first);
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wish_picks_the_interface() {
        let all = [
            ("lo", "127.0.0.1"),
            ("docker0", "192.0.2.1"),
            ("eth10", "2001:db8::2"),
            ("eth10", "192.0.2.2"),
            ("eth1", "192.0.2.3"),
            ("ib0", "192.0.2.4"),
        ]
        .map(|(name, address)| Interface { name: name.into(), address: address.parse().unwrap() });
        for (wish, address) in [
            ("", "192.0.2.4"),
            ("lo", "127.0.0.1"),
            ("eth1", "192.0.2.2"),
            ("=eth1", "192.0.2.3"),
            ("wlan, docker, eth", "192.0.2.1"),
            ("^ib", "192.0.2.2"),
            ("^=ib0,eth10", "192.0.2.3"),
            ("^ib,eth", "192.0.2.1"),
        ] {
            assert_eq!(choose(&all, wish).unwrap().address.to_string(), address, "{wish}");
        }
        let error = choose(&all, "=eth").unwrap_err().to_string();
        assert!(error.ends_with("are: docker0, eth1, eth10, ib0, lo"), "{error}");
    }
}
